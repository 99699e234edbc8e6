apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: affectserve-tools, newName: affectserve-tools-gpu}
  - {name: affectserve-triton, newName: affectserve-triton-gpu}
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: replace, path: /spec/template/spec/volumes/0/persistentVolumeClaim/claimName, value: affectserve-gpu-models}
      - {op: add, path: /spec/template/spec/initContainers/0/args/-, value: --device=gpu}
      - {op: add, path: /spec/template/spec/initContainers/0/resources/limits, value: {nvidia.com/gpu: 1}}
      - {op: add, path: /spec/template/spec/initContainers/1/resources/limits, value: {nvidia.com/gpu: 1, memory: 16Gi}}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-running=256}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-prefill-tokens=16384}
  - target: {kind: PersistentVolumeClaim}  # a repository is for one kind of device
    patch: |
      - {op: replace, path: /metadata/name, value: affectserve-gpu-models}
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - {op: replace, path: /spec/metrics/1/pods/target/averageValue, value: "128"}
