apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [models.yaml, deployment.yaml, service.yaml, scaling.yaml]
