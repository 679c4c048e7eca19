# vLLM on one GPU, with kvloft in its pod. It meets the Pod Security Standard "restricted".
# Replace kvloft:0.1.0 with your image. docs/kubernetes.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-kvloft
data:
  kvloft.yaml: |
    metrics: 0.0.0.0:9464
    memory: 16Gi  # The volume "pool" and the container's memory must grow with it.
    memory-path: /pool
---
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
      # Shows the GPUs to the daemon, which has none of its own. Without it vLLM stages the copies.
      runtimeClassName: nvidia
      # CUDA IPC is reported to fail between equal PID numbers in different namespaces.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      # The Service would set VLLM_PORT to a URL, which vLLM refuses.
      enableServiceLinks: false
      # 30 s for vLLM's requests, then 60 s for the drain and 12 s for the daemon to stop.
      terminationGracePeriodSeconds: 120
      securityContext:
        # vLLM's own user. The daemon shares it, for the socket and for CUDA IPC.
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
        # It has no probe, since each kind would hold vLLM back or take it out of service.
        # kvloft-sidecar restarts the daemon inside the container, and drains it after vLLM stops.
        - name: kvloft
          image: kvloft:0.1.0
          restartPolicy: Always
          command: [kvloft-sidecar, --config, /etc/kvloft/kvloft.yaml]
          env:
            - {name: KVLOFT_ADDRESS, value: "unix:///run/kvloft/kvloft.sock"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            - {name: kvloft-metrics, containerPort: 9464}
          resources:
            # The pool's volume counts as this container's memory, and the daemon needs some more.
            # A CPU limit would stall copies that requests wait for.
            requests: {cpu: "2", memory: 21Gi}
            limits: {memory: 21Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/kvloft, readOnly: true}
            - {name: socket, mountPath: /run/kvloft}
            - {name: pool, mountPath: /pool}
            - {name: shm, mountPath: /dev/shm}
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
        - {name: config, configMap: {name: vllm-kvloft}}
        - {name: connector, emptyDir: {}}
        - {name: socket, emptyDir: {}}
        # At least a 32nd more than the pool, for its table.
        - {name: pool, emptyDir: {medium: Memory, sizeLimit: 17Gi}}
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
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    # The metrics have no authentication, so only Prometheus's namespace may read them.
    - ports: [{port: 9464}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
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
    - port: kvloft-metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: kvloft}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
