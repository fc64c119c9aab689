apiVersion: apps/v1
kind: Deployment
metadata:
  name: stokehold-worker
spec: # KEDA sets the number of replicas
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no spare GPU, and jobs wait safely
  selector:
    matchLabels: {app.kubernetes.io/name: stokehold-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stokehold-worker}
    spec:
      terminationGracePeriodSeconds: 40 # above drain_seconds + 10
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true # the pod's first process then reaps an engine's orphans
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: stokehold-worker
          args: [worker, /etc/stokehold/fleet.toml, --model, "$(MODEL)", --roll, --probes, "0.0.0.0:9100"]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: stokehold, key: REDIS_PASSWORD}}
            - {name: STOKEHOLD_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@stokehold-redis:6379/0"}
            - name: STOKEHOLD_WEBHOOK_SECRET
              valueFrom: {secretKeyRef: {name: stokehold, key: STOKEHOLD_WEBHOOK_SECRET, optional: true}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: stokehold, key: HF_TOKEN, optional: true}}
            - name: MODEL
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['stokehold/model']"}}
          ports:
            - {name: probes, containerPort: 9100}
          startupProbe: # half an hour, to download and load the weights
            httpGet: {path: /started, port: probes}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /alive, port: probes}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: fleet, mountPath: /etc/stokehold}
            - {name: weights, mountPath: /weights}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: fleet, configMap: {name: stokehold-fleet}}
        - {name: weights, emptyDir: {}} # a shared claim here saves each new pod the download
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
