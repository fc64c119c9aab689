# kubectl apply -k deploy. docs/deploy.md lists what the cluster needs first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stokehold
resources:
  - kubernetes/redis.yaml
  - kubernetes/gateway.yaml
  - kubernetes/flower.yaml
  - kubernetes/monitoring.yaml
  - kubernetes/chat
  - kubernetes/mini
configMapGenerator:
  - name: stokehold-fleet # its name gets a hash, so a change to the file rolls the pods
    files: [fleet.toml]
images: # where you pushed the Dockerfile's two targets
  - {name: stokehold-app, newName: registry.example.com/stokehold-app, newTag: 0.2.0}
  - {name: stokehold-worker, newName: registry.example.com/stokehold-worker, newTag: 0.2.0}
