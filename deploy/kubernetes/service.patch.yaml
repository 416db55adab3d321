# What the pods of the three services have in common.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      shareProcessNamespace: true  # so that the pod's first process reaps orphans
      containers:
        - name: judgeloop
          workingDir: /project
          env:  # torch would start a thread for each of the node's cores
            - {name: OMP_NUM_THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
          # A service answers /health while its model loads, and /ready once it takes work.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 30
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 10
          volumeMounts:
            - {name: project, mountPath: /project/recipe.yaml, subPath: recipe.yaml, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: project, configMap: {name: judgeloop-run}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}  # NCCL needs more than a container's 64 MB
