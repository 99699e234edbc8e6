# A pod is an orchestrator with its own Triton on loopback, so neither the admin secret nor a step crosses the network.
apiVersion: apps/v1
kind: Deployment
metadata: {name: affectserve}
spec:
  selector: {matchLabels: {app: affectserve}}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  template:
    metadata:
      labels: {app: affectserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      enableServiceLinks: false  # or the Service would set AFFECTSERVE_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75  # the pause before stopping, --drain-s, and Triton's exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # touching every file would reload the other pods' models
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: affectserve}}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: affectserve-models}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
      initContainers:
        - name: export  # the first pod exports, under a lock; the others find nothing missing
          image: affectserve-tools:0.2.0
          args: [export, --only-missing]
          volumeMounts: [{name: models, mountPath: /models}]
          resources: {requests: {cpu: "2", memory: 5Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        - name: triton
          restartPolicy: Always  # a sidecar, which is stopped only once the orchestrator has drained
          image: affectserve-triton:0.2.0
          args: [triton]
          env:
            - {name: AFFECTSERVE_ADMIN_TOKEN, valueFrom: {secretKeyRef: {name: affectserve, key: admin-token}}}
            - {name: AFFECTSERVE_THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
          volumeMounts: [{name: models, mountPath: /models}, {name: shared-memory, mountPath: /dev/shm}]
          resources: {requests: {cpu: "2", memory: 4Gi}, limits: {memory: 6Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe:
            exec: {command: [affectserve, health, "--server=127.0.0.1:8001"]}
            periodSeconds: 2
            timeoutSeconds: 8
            failureThreshold: 60
          livenessProbe:
            exec: {command: [affectserve, health, "--server=127.0.0.1:8001"]}
            timeoutSeconds: 8
      containers:
        - name: affectserve
          image: affectserve:0.2.0
          args:
            - serve
            - --host=0.0.0.0
            - --metrics-port=9090
            - --triton=127.0.0.1:8001
            - --allow-plaintext
            - --max-connection-age-s=30  # so that clients find new pods
          env:
            - {name: AFFECTSERVE_ADMIN_TOKEN, valueFrom: {secretKeyRef: {name: affectserve, key: admin-token}}}
            - {name: AFFECTSERVE_API_KEYS, valueFrom: {secretKeyRef: {name: affectserve, key: api-keys}}}
          ports: [{name: grpc, containerPort: 50051}, {name: metrics, containerPort: 9090}]
          volumeMounts: [{name: models, mountPath: /models}]
          resources: {requests: {cpu: 500m, memory: 512Mi}, limits: {memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 2, timeoutSeconds: 2}
          # Late, since the service revives a lost model by itself.
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 18}
          lifecycle: {preStop: {sleep: {seconds: 35}}}  # until clients have looked the name up again
