# vLLM on one GPU, served by the node's daemon from the Helm chart. It meets the Pod Security
# Standard "restricted". Replace kvloft:0.1.0 with your image. docs/kubernetes.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  progressDeadlineSeconds: 3600  # The image and the weights are large.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # So that an update needs no spare GPU.
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      automountServiceAccountToken: false
      # The Service would set VLLM_PORT to a URL, which vLLM refuses.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        # vLLM's own user, and the chart's runAsUser.
        runAsUser: 2000
        runAsGroup: 0
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: connector
          image: kvloft:0.1.0
          command: [cp, -R, /usr/local/share/kvloft/python/., /opt/kvloft/]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: connector, mountPath: /opt/kvloft}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            - --max-model-len=24576
            - --gpu-memory-utilization=0.9  # The daemon's CUDA context needs room too.
            - --shutdown-timeout=30
            - --kv-transfer-config
            - '{"kv_connector": "KvloftConnector", "kv_role": "kv_both"}'
          workingDir: /home/vllm
          env:
            - {name: PYTHONPATH, value: /opt/kvloft}
            - {name: KVLOFT_ADDRESS, value: "unix:///run/kvloft/kvloft.sock"}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: connector, mountPath: /opt/kvloft, readOnly: true}
            - {name: socket, mountPath: /run/kvloft, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
      volumes:
        - {name: connector, emptyDir: {}}
        # The chart makes this claim in each of its engineNamespaces.
        - {name: socket, persistentVolumeClaim: {claimName: kvloft-socket, readOnly: true}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        - {name: home, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Leave this out where there is no Prometheus operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
  labels:
    release: prometheus  # kube-prometheus-stack reads only what has the name of its release.
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  podMetricsEndpoints:
    - port: http
      interval: 15s
