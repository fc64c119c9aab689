apiVersion: v1
kind: Service
metadata:
  name: stokehold-flower
spec:
  selector: {app.kubernetes.io/name: stokehold-flower}
  ports:
    - {name: http, port: 5555, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stokehold-flower
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stokehold-flower}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stokehold-flower}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: flower
          image: stokehold-app
          args: [flower, --host, 0.0.0.0, --port, "5555"]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: stokehold, key: REDIS_PASSWORD}}
            - {name: STOKEHOLD_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@stokehold-redis:6379/0"}
            - name: FLOWER_BASIC_AUTH
              valueFrom: {secretKeyRef: {name: stokehold, key: FLOWER_BASIC_AUTH}}
          ports:
            - {name: http, containerPort: 5555}
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
