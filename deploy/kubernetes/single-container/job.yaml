# A training job and its broker in one container, since the NVIDIA device plugin cannot give one
# GPU to two.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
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
      containers:
        - name: train
          image: arena-broker:cuda12
          command:
            - with-broker
            - --device=0
            - --metrics=:9464
            - --log-format=json
            - --
          # Replace the image and these with yours.
          args: [python, /opt/arena-broker/examples/train.py]
          env:
            # The root is read-only, and CuPy and PyTorch cache compiled kernels here.
            - name: HOME
              value: /tmp
            - name: ARENA_BROKER_SOCKET
              value: /run/arena/broker/broker.sock
            # Seconds that connect() waits for a broker to appear.
            - name: ARENA_BROKER_WAIT
              value: "120"
            # Seconds that a call waits for the broker to come back.
            - name: ARENA_BROKER_TIMEOUT
              value: "120"
          ports:
            - name: arena-metrics
              containerPort: 9464
          # A failed liveness probe ends the training too, so it allows for a restart of the broker.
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
          resources:
            requests:
              cpu: "2"
              memory: 9Gi
            limits:
              cpu: "8"
              memory: 9Gi
              nvidia.com/gpu: 1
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
            - name: shm
              mountPath: /dev/shm
