# A pool of workers as a Deployment, which meet at a daemon. From this directory:
#
#   kubectl create secret generic pool-token --from-literal=token=$(openssl rand -hex 32)
#   kubectl apply -f pool.yaml
#   kubectl scale deployment pool-workers --replicas=8
#
# Any pod with the token can then use it, through `rpcdist.connect("pool-coordinator:29500")`. The pool serves clients
# until it is stopped. A driver that joins with `init_rpc(elastic=True)` instead ends the job when it shuts down, and
# Kubernetes then starts the workers again for the next.
#
# Not tested on a Kubernetes cluster. The tests run this file's two commands with its variables as processes on one Linux
# host, where they scale the workers and replace the daemon.
apiVersion: v1
kind: Service
metadata:
  name: pool-coordinator
spec:
  selector: { app: pool-coordinator }
  ports:
    - port: 29500
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pool-coordinator
spec:
  replicas: 1
  strategy: { type: Recreate } # two daemons at once would start two jobs
  selector:
    matchLabels: { app: pool-coordinator }
  template:
    metadata:
      labels: { app: pool-coordinator }
    spec:
      enableServiceLinks: false
      containers:
        - name: coordinator
          image: your-image # any with Python and rpcdist
          command: [rpcdist, coordinator, --bind, "0.0.0.0:29500"]
          env:
            - { name: RPCDIST_TOKEN_FILE, value: /secret/token }
          volumeMounts:
            - { name: token, mountPath: /secret, readOnly: true }
      volumes:
        - name: token
          secret: { secretName: pool-token }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pool-workers
spec:
  replicas: 4
  selector:
    matchLabels: { app: pool-workers }
  template:
    metadata:
      labels: { app: pool-workers }
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # on SIGTERM a worker finishes its calls, and leaves
      containers:
        - name: worker
          image: your-image
          command: [rpcdist, worker, --elastic]
          env:
            - { name: RPCDIST_COORDINATOR, value: "pool-coordinator:29500" }
            - { name: RPCDIST_TOKEN_FILE, value: /secret/token }
          volumeMounts:
            - { name: token, mountPath: /secret, readOnly: true }
      volumes:
        - name: token
          secret: { secretName: pool-token }
