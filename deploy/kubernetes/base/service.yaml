# Headless: the name gives every ready pod, and a gRPC client sends each call to the next.
# A cluster IP would keep all of a client's calls on the pod that took its connection.
apiVersion: v1
kind: Service
metadata: {name: affectserve}
spec:
  clusterIP: None
  selector: {app: affectserve}
  ports: [{name: grpc, port: 50051, appProtocol: grpc}]
