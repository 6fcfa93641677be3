# The executor pod template. Spark sets the pod's name and the executor's image, CPU and memory.
apiVersion: v1
kind: Pod
metadata:
  name: executor
spec:
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 185
    runAsGroup: 185
    seccompProfile:
      type: RuntimeDefault
  volumes:
    # It outlives the broker's restarts. Anyone can write to the root of an emptyDir, so the
    # broker makes a directory of its own inside.
    - name: arena
      emptyDir:
        medium: Memory
        sizeLimit: 16Mi
    - name: tmp
      emptyDir: {}
    # DataLoader workers and NCCL share memory here, and a container's default is 64 MiB.
    - name: shm
      emptyDir:
        medium: Memory
  resourceClaims:
    # From ../kubernetes/sidecar/claim.yaml.
    - name: gpu
      resourceClaimTemplateName: one-gpu
  initContainers:
    - name: arena-broker
      image: arena-broker:cuda12
      restartPolicy: Always
      command: [arena-broker]
      args:
        - --device=0
        # IPC handles would need a shared process namespace, and would die with the broker.
        - --handles=fd
        - --metrics=:9464
        - --log-format=json
      env:
        - name: ARENA_BROKER_SOCKET
          value: /run/arena/broker/broker.sock
      ports:
        - name: arena-metrics
          containerPort: 9464
      startupProbe:
        exec:
          command: [arena-broker, health]
        periodSeconds: 2
        timeoutSeconds: 10
        failureThreshold: 60
      readinessProbe:
        exec:
          command: [arena-broker, health]
        periodSeconds: 15
        timeoutSeconds: 10
      livenessProbe:
        exec:
          command: [arena-broker, health]
        periodSeconds: 15
        timeoutSeconds: 10
        failureThreshold: 4
      # On the host device, or a GPU that shares the host's memory, add the whole capacity.
      resources:
        requests:
          cpu: 250m
          memory: 1Gi
        limits:
          cpu: "2"
          memory: 1Gi
        claims:
          - name: gpu
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: arena
          mountPath: /run/arena
        - name: tmp
          mountPath: /tmp
  containers:
    - name: executor
      image: set-by-spark
      env:
        - name: ARENA_BROKER_SOCKET
          value: /run/arena/broker/broker.sock
        # Seconds that connect() waits for a broker to appear.
        - name: ARENA_BROKER_WAIT
          value: "360"
        # Seconds that a call waits for the broker to come back.
        - name: ARENA_BROKER_TIMEOUT
          value: "360"
      resources:
        claims:
          - name: gpu
      # Spark's entry point writes to its working directory, so the root stays writable.
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: arena
          mountPath: /run/arena
        - name: shm
          mountPath: /dev/shm
