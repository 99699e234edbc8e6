# All pods share the repository. Its file system must have flock, as NFSv4 and CephFS do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: affectserve-models}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 20Gi}}
