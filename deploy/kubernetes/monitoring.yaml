# For the Prometheus Operator. Pods are scraped ready or not, so an outage of Redis is seen.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stokehold-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stokehold-gateway}
  podMetricsEndpoints:
    - port: http
      interval: 10s
      authorization:
        credentials: {name: stokehold, key: STOKEHOLD_API_KEY}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stokehold-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stokehold-worker}
  podMetricsEndpoints:
    - port: probes
      interval: 15s
