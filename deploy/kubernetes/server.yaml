# Serves the run of paceline.yaml, while it trains and after. Callers send the token of this secret:
#   openssl rand -hex 32 | tr -d '\n' |
#     kubectl create secret generic paceline-server --from-file=PACELINE_TOKEN=/dev/stdin
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-server
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: paceline-server }
  template:
    metadata:
      labels: { app.kubernetes.io/name: paceline-server }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: server
          image: paceline-server
          imagePullPolicy: IfNotPresent
          args: [paceline-server, serve, /data/runs/example, "--http=0.0.0.0:8080"]
          envFrom: [{ secretRef: { name: paceline-server } }]
          ports: [{ name: http, containerPort: 8080 }]
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 2, failureThreshold: 90 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 2 }
          resources: { requests: { cpu: 1, memory: 2G } }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: data, mountPath: /data, readOnly: true }]
      volumes:
        - { name: data, persistentVolumeClaim: { claimName: paceline-data, readOnly: true } }
---
apiVersion: v1
kind: Service
metadata:
  name: paceline-server
spec:
  selector: { app.kubernetes.io/name: paceline-server }
  ports: [{ name: http, port: 80, targetPort: http }]
