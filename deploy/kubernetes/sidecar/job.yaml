# A training job with the broker as a native sidecar. Both use the GPU of one claim.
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
      resourceClaims:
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
        # Replace the image and the command with yours.
        - name: train
          image: arena-broker:cuda12
          command: [python, /opt/arena-broker/examples/train.py]
          env:
            # The root is read-only, and CuPy and PyTorch cache compiled kernels here.
            - name: HOME
              value: /tmp
            - name: ARENA_BROKER_SOCKET
              value: /run/arena/broker/broker.sock
            # Seconds that connect() waits for a broker to appear.
            - name: ARENA_BROKER_WAIT
              value: "360"
            # Seconds that a call waits for the broker to come back.
            - name: ARENA_BROKER_TIMEOUT
              value: "360"
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              cpu: "8"
              memory: 8Gi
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
            - name: shm
              mountPath: /dev/shm
