apiVersion: apps/v1
kind: Deployment
metadata: {name: hlod-worker}
spec:
  replicas: 2
  selector:
    matchLabels: {app: hlod, role: worker}
  template:
    metadata:
      labels: {app: hlod, role: worker}
    spec:
      enableServiceLinks: false # a Service named hlod would set HLOD_PORT
      terminationGracePeriodSeconds: 35
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - name: artifacts
          persistentVolumeClaim: {claimName: hlod-artifacts}
      containers:
        - name: hlod
          image: hlod:cpu
          args: [worker, --device, host, --workers, "2"]
          envFrom:
            - configMapRef: {name: hlod}
          volumeMounts: [{name: artifacts, mountPath: /data}]
          ports: [{name: http, containerPort: 8471}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 24Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hlod-gpu-worker}
spec:
  replicas: 1
  strategy: # the old pod goes first, since there may be no spare GPU for the new one
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: hlod, role: gpu-worker}
  template:
    metadata:
      labels: {app: hlod, role: gpu-worker}
    spec:
      enableServiceLinks: false # a Service named hlod would set HLOD_PORT
      terminationGracePeriodSeconds: 35
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - name: artifacts
          persistentVolumeClaim: {claimName: hlod-artifacts}
        - name: shared-memory # for NCCL, which needs more than a container's usual 64 MB
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: hlod
          image: hlod:gpu
          args: [worker, --device, "cuda:0", --workers, "2"] # one child owns the GPU, and one compiles
          envFrom:
            - configMapRef: {name: hlod}
          volumeMounts: [{name: artifacts, mountPath: /data}, {name: shared-memory, mountPath: /dev/shm}]
          ports: [{name: http, containerPort: 8471}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources: # a program for several devices needs as many GPUs in one pod
            requests: {cpu: "2", memory: 8Gi, nvidia.com/gpu: "1"}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
