apiVersion: v1
kind: ConfigMap
metadata: {name: hlod}
data:
  HLOD_HOST: 0.0.0.0
  HLOD_REDIS: redis://hlod-redis:6379
  HLOD_DATA: /data
  HLOD_STORE_BYTES: 64GiB # jobs' inputs and results may take a quarter more
  HLOD_PROBE_PORT: "8471"
---
# With no storage class that many nodes can write to, set HLOD_S3 above, make `artifacts` an emptyDir,
# and leave out this claim and the Job.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: hlod-artifacts}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# Kubernetes does not apply `fsGroup` to most ReadWriteMany volumes, so this gives hlod's user the volume's top folder.
# Where root is not allowed to, as on NFS with root_squash, do the same on the file server.
apiVersion: batch/v1
kind: Job
metadata: {name: hlod-prepare-volume}
spec:
  ttlSecondsAfterFinished: 60 # a Job cannot be changed, so it must be gone by the next `kubectl apply`
  template:
    spec:
      restartPolicy: OnFailure
      volumes:
        - name: artifacts
          persistentVolumeClaim: {claimName: hlod-artifacts}
      containers:
        - name: chown
          image: hlod:cpu
          command: [sh, -c, "chown 10001:10001 /data && chmod 2775 /data"]
          securityContext: {runAsUser: 0}
          volumeMounts: [{name: artifacts, mountPath: /data}]
