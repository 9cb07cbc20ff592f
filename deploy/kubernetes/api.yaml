apiVersion: apps/v1
kind: Deployment
metadata: {name: hlod-api}
spec:
  replicas: 2
  selector:
    matchLabels: {app: hlod, role: api}
  template:
    metadata:
      labels: {app: hlod, role: api}
    spec:
      enableServiceLinks: false # a Service named hlod would set HLOD_PORT
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - name: artifacts
          persistentVolumeClaim: {claimName: hlod-artifacts}
      containers:
        - name: hlod
          image: hlod:cpu
          args: [serve]
          envFrom:
            - configMapRef: {name: hlod}
            - secretRef: {name: hlod-keys}
          volumeMounts: [{name: artifacts, mountPath: /data}]
          ports: [{name: http, containerPort: 8470}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          readinessProbe: # with no worker, an API still serves what is cached
            httpGet: {path: "/readyz?need_worker=false", port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # requests still arrive until every node has learnt that the pod is leaving
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata: {name: hlod}
spec:
  selector: {app: hlod, role: api}
  ports: [{name: http, port: 8470, targetPort: http}]
