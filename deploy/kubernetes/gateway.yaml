# Gateways never scale to zero: they export the backlog that wakes the workers.
apiVersion: v1
kind: Service
metadata:
  name: stokehold-gateway
spec:
  selector: {app.kubernetes.io/name: stokehold-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For the Files and Batches APIs. Not needed if the fleet file sets [files] url.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stokehold-files
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stokehold-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: stokehold-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stokehold-gateway}
    spec:
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: gateway
          image: stokehold-app
          args: [gateway, /etc/stokehold/fleet.toml, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: stokehold, key: REDIS_PASSWORD}}
            - {name: STOKEHOLD_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@stokehold-redis:6379/0"}
            - name: STOKEHOLD_WEBHOOK_SECRET
              valueFrom: {secretKeyRef: {name: stokehold, key: STOKEHOLD_WEBHOOK_SECRET, optional: true}}
            - name: STOKEHOLD_API_KEY
              valueFrom: {secretKeyRef: {name: stokehold, key: STOKEHOLD_API_KEY}}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # until the Service stops sending it calls
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: fleet, mountPath: /etc/stokehold}
            - {name: files, mountPath: /data}
      volumes:
        - {name: fleet, configMap: {name: stokehold-fleet}}
        - {name: files, persistentVolumeClaim: {claimName: stokehold-files}}
