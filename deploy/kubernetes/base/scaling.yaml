apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: affectserve}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: affectserve}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: affectserve}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: affectserve}
  minReplicas: 2
  maxReplicas: 64
  # Both need prometheus-adapter, whose default rules sum a pod's lanes. The larger demand wins.
  metrics:
    - type: Pods
      pods:
        metric: {name: affectserve_queue_depth}
        target: {type: AverageValue, averageValue: "2"}
    - type: Pods  # queues are empty wherever there are enough pods, so alone they would scale down too far
      pods:
        metric: {name: affectserve_calls_under_way}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
