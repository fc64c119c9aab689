# One durable Redis. For failover, leave this file out and give the parts a Sentinel URL.
apiVersion: v1
kind: Service
metadata:
  name: stokehold-redis
spec:
  selector: {app.kubernetes.io/name: stokehold-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stokehold-redis
spec:
  serviceName: stokehold-redis
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stokehold-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stokehold-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: redis:8
          args: [redis-server, --port, "6379", --dir, /data, --requirepass, "$(REDISCLI_AUTH)",
                 --appendonly, "yes", --appendfsync, always, --save, "", --list-max-listpack-size, "-5",
                 --maxmemory, 2gb, --maxmemory-policy, noeviction]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: stokehold, key: REDIS_PASSWORD}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli -p 6379 ping | grep -q PONG"]}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: # twice maxmemory, for the fork that rewrites the append-only file
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
