# Two replicas of a large model on OpenShift, each with 8 GPUs and a pool of 256 GiB. They share
# 3 TiB of CephFS, and tell llm-d's router what they hold. docs/kubernetes.md has the steps, and
# sidecar.yaml the reasons for what the two files have in common.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvloft-shared
spec:
  storageClassName: ocs-storagecluster-cephfs
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 3200Gi}  # The tier's size, and 3% for its bookkeeping.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-models
spec:
  storageClassName: ocs-storagecluster-cephfs
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 600Gi}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-kvloft
data:
  kvloft.yaml: |
    metrics: 0.0.0.0:9464
    log-format: json
    memory: 256Gi
    memory-path: /pool
    tiers:
      - {type: fs, name: cephfs, path: /mnt/shared/kvloft, size: 3Ti}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  progressDeadlineSeconds: 10800
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm
        llm-d.ai/guide: precise-prefix-cache-routing  # What that guide's router selects.
    spec:
      runtimeClassName: nvidia
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        # The policy restricted-v2 adds the project's user and fsGroup. Without the next line, each
        # start would walk through all that CephFS holds.
        fsGroupChangePolicy: OnRootMismatch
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
            requests: {cpu: "8", memory: 272Gi}
            limits: {memory: 272Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/kvloft, readOnly: true}
            - {name: socket, mountPath: /run/kvloft}
            - {name: pool, mountPath: /pool}
            - {name: shared, mountPath: /mnt/shared}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [vllm, serve]
          args:
            - nvidia/Llama-3_1-Nemotron-Ultra-253B-v1
            - --trust-remote-code  # Its configuration is code in its repository.
            - --tensor-parallel-size=8
            - --enable-scale-out  # The router has its prompts tokenized here.
            - --gpu-memory-utilization=0.9
            - --shutdown-timeout=30
            - --kv-transfer-config
            - '{"kv_connector": "KvloftConnector", "kv_role": "kv_both"}'
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5556", "replay_endpoint": "tcp://*:5559",
              "topic": "kv@$(POD_IP):8000@nvidia/Llama-3_1-Nemotron-Ultra-253B-v1"}
          workingDir: /home/vllm
          env:
            - {name: PYTHONPATH, value: /opt/kvloft}
            - {name: KVLOFT_ADDRESS, value: "unix:///run/kvloft/kvloft.sock"}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
            - {name: HF_HUB_CACHE, value: /mnt/models}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5556}
            - {name: kv-replay, containerPort: 5559}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 2160  # The first start downloads 500 GB.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: connector, mountPath: /opt/kvloft, readOnly: true}
            - {name: socket, mountPath: /run/kvloft, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
            - {name: models, mountPath: /mnt/models}
      volumes:
        - {name: config, configMap: {name: vllm-kvloft}}
        - {name: connector, emptyDir: {}}
        - {name: socket, emptyDir: {}}
        - {name: pool, emptyDir: {medium: Memory, sizeLimit: 264Gi}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
        - {name: home, emptyDir: {}}
        - {name: shared, persistentVolumeClaim: {claimName: kvloft-shared}}
        - {name: models, persistentVolumeClaim: {claimName: vllm-models}}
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
    # The events carry the prompts' tokens, so only this project, with the router, may read them.
    - ports: [{port: 5556}, {port: 5559}]
      from:
        - podSelector: {}
    - ports: [{port: 9464}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: openshift-user-workload-monitoring}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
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
