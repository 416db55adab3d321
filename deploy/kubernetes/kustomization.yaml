# One run. `judgeloop launch kubernetes` puts its name in place of `judgeloop-run`, chooses images and GPUs,
# and adds the recipe and the Secrets. Settings of your cluster go in an overlay; see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - judge.yaml
  - rollout.yaml
  - trainer.yaml
  - storage.yaml
  - network.yaml
  - monitoring.yaml

labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: judgeloop
      app.kubernetes.io/instance: judgeloop-run

patches:
  - path: restricted.patch.yaml
    target: {kind: Deployment|Job}
  - path: service.patch.yaml
    target: {kind: Deployment|Job, labelSelector: "app.kubernetes.io/component in (judge, rollout, trainer)"}
