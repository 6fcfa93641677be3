# For the Spark pod orchestrator on a DGX Spark. Its YAML parser is a small one: indent every list
# under its key, and use no flow style, block scalar, anchor or trailing comment.
apiVersion: v1
kind: Pod
metadata:
  name: arena-train
spec:
  restartPolicy: Never
  volumes:
    # An emptyDir would be a separate tmpfs in each container.
    - name: arena
      hostPath:
        path: /var/lib/arena-broker/train
    # DataLoader workers and NCCL share memory here, and a container's default is 64 MiB.
    - name: shm
      emptyDir:
        medium: Memory
  containers:
    # An init container would block the pod, and only the first container is probed.
    - name: arena-broker
      image: localhost/arena-broker:cuda13
      command:
        - arena-broker
      args:
        - --device=0
        - --handles=fd
        # The GPU shares the machine's memory. Keep this below the container's limit.
        - --capacity=16GiB
      env:
        - name: ARENA_BROKER_SOCKET
          value: /run/arena/broker/broker.sock
      livenessProbe:
        exec:
          command:
            - arena-broker
            - health
        initialDelaySeconds: 30
        periodSeconds: 15
        timeoutSeconds: 10
        failureThreshold: 4
      # A GPU limit shows the GPU to a container, and only requests are scheduled. So both
      # containers have the limit, and one has the request.
      resources:
        requests:
          cpu: 250m
          memory: 18Gi
        limits:
          cpu: "2"
          memory: 18Gi
          nvidia.com/gpu: "1"
      securityContext:
        runAsUser: 10001
        runAsNonRoot: true
        capabilities:
          drop:
            - ALL
      volumeMounts:
        - name: arena
          mountPath: /run/arena
    # Replace the image and the command with yours.
    - name: train
      image: localhost/arena-broker:cuda13
      command:
        - python
      args:
        - /opt/arena-broker/examples/train.py
      env:
        - name: ARENA_BROKER_SOCKET
          value: /run/arena/broker/broker.sock
        # Both containers start at once, and this is what orders them.
        - name: ARENA_BROKER_WAIT
          value: "120"
        - name: ARENA_BROKER_TIMEOUT
          value: "120"
      resources:
        requests:
          cpu: "4"
          memory: 8Gi
          nvidia.com/gpu: "1"
        limits:
          cpu: "8"
          memory: 8Gi
          nvidia.com/gpu: "1"
      securityContext:
        runAsUser: 10001
        runAsNonRoot: true
        capabilities:
          drop:
            - ALL
      volumeMounts:
        - name: arena
          mountPath: /run/arena
        - name: shm
          mountPath: /dev/shm
