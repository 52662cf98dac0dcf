# Use block storage. SQLite's locks and its log are not safe on NFS or SMB.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: witness-consumer
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
