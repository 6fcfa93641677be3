# Runs `make gpu-check` under the Spark pod orchestrator, in the YAML that train.yaml describes.
# The orchestrator reports most failed pods as completed, so read the results directory instead.
apiVersion: v1
kind: Pod
metadata:
  name: arena-gpu-check
spec:
  restartPolicy: Never
  volumes:
    - name: checkout
      hostPath:
        path: /var/lib/arena-broker/checkout
    - name: results
      hostPath:
        path: /var/lib/arena-broker/results
  containers:
    - name: check
      image: python:3.12-bookworm
      command:
        - sh
      args:
        - /checkout/deploy/dgx-spark/gpu-check.sh
        - /checkout
        - /results
      env:
        - name: HOME
          value: /tmp
      resources:
        requests:
          cpu: "4"
          memory: 32Gi
          nvidia.com/gpu: "1"
        limits:
          cpu: "8"
          memory: 32Gi
          nvidia.com/gpu: "1"
      securityContext:
        runAsUser: 10001
        runAsNonRoot: true
        capabilities:
          drop:
            - ALL
      volumeMounts:
        - name: checkout
          mountPath: /checkout
          readOnly: true
        - name: results
          mountPath: /results
