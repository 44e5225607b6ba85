# Four workers as an indexed Job. From this directory:
#
#   kubectl create secret generic hello-token --from-literal=token=$(openssl rand -hex 32)
#   kubectl create configmap hello-program --from-file=hello.py
#   kubectl apply -f job.yaml
#
# Not tested on a Kubernetes cluster. rpcdist is tested in Linux network namespaces that have the host names and
# variables which Kubernetes documents for these pods.
#
# The rank is the pod's index, and the workers meet at the pod with index 0.
apiVersion: v1
kind: Service
metadata:
  name: hello-workers
spec:
  clusterIP: None # gives each pod a name in DNS
  publishNotReadyAddresses: true
  selector:
    job-name: hello
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hello
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A failed pod is not started again, and the others go on. For workers that come and go, see pool.yaml.
  # This needs Kubernetes 1.29. To end them all when one fails, use `backoffLimit: 0` instead.
  backoffLimitPerIndex: 0
  template:
    spec:
      subdomain: hello-workers
      restartPolicy: Never
      enableServiceLinks: false
      containers:
        - name: worker
          image: your-image # any with Python and rpcdist
          command: [python, /program/hello.py]
          env:
            - name: WORLD_SIZE
              value: "4" # as completions; Kubernetes does not tell the pods
            - name: RPCDIST_TOKEN_FILE
              value: /secret/token
          volumeMounts:
            - { name: program, mountPath: /program }
            - { name: token, mountPath: /secret, readOnly: true }
      volumes:
        - name: program
          configMap: { name: hello-program }
        - name: token
          secret: { secretName: hello-token }
