# Replicas = (waiting + running) / threshold. Counting the running keeps a busy worker from being scaled away.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: stokehold-worker
spec:
  scaleTargetRef:
    name: stokehold-worker
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  cooldownPeriod: 600 # idle seconds before the last worker goes
  fallback: {failureThreshold: 6, replicas: 1}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        ignoreNullValues: "false" # no figures must not read as no work
        activationThreshold: "0"
        threshold: set by each model
        query: set by each model
