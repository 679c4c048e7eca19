{{- if .Values.daemonSet.enabled }}
{{- $name := include "kvloft.name" . }}
{{- $plan := include "kvloft.plan" . | fromYaml }}
{{- $image := required "set image to the one that you have built and pushed" .Values.image }}
{{- $poolMi := include "kvloft.poolVolume" . | atoi }}
{{- $memoryMi := include "kvloft.mebibytes" .Values.requests.memoryBesidePool | atoi | add $poolMi }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kvloft.labels" . | nindent 4 }}
data:
  kvloft.yaml: | {{- toYaml $plan.config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kvloft.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvloft.selector" . | nindent 6 }}
  # Two daemons cannot share a node's socket, pool or drives, so the old one goes first.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.daemonSet.maxUnavailable }}}
  minReadySeconds: 10
  template:
    metadata:
      labels: {{- include "kvloft.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ toYaml $plan.config | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: kvloft
    spec:
      {{- range $key := list "runtimeClassName" "serviceAccountName" "priorityClassName" "imagePullSecrets" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      nodeSelector: {{ .Values.nodeSelector | default (dict "nvidia.com/gpu.present" "true") | toJson }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 60 s for the drain, and 12 s for the daemon to stop.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsUser: {{ int64 .Values.runAsUser }}
        # Engines that run as another user join this group to open the socket.
        runAsGroup: 10001
        runAsNonRoot: true
        # For secrets and claims. It does not apply to a node's folders.
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {{ toJson .Values.seccompProfile }}
      initContainers:
        # The node's folders are root's, so this makes the daemon's own in them and hands them over.
        - name: folders
          image: {{ $image | quote }}
          command:
            - sh
            - -ec
            - |
              for folder; do
                mkdir -p "$folder"
                chown -hR {{ int64 .Values.runAsUser }}:10001 "$folder"
              done
            - folders
            - /run/kvloft
            {{- range $plan.folders }}
            - {{ .mountPath }}/{{ $name }}
            {{- end }}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: socket, mountPath: /run/kvloft}
            {{- range $plan.folders }}
            - {name: {{ .name }}, mountPath: {{ .mountPath }}}
            {{- end }}
      containers:
        - name: kvloft
          image: {{ $image | quote }}
          command: [kvloft, serve, --config, /etc/kvloft/config/kvloft.yaml]
          env:
            - {name: KVLOFT_ADDRESS, value: "unix:///run/kvloft/kvloft.sock"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          {{- with $plan.s3Secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: kvloft-metrics, containerPort: 9464}
            {{- if $plan.peers }}
            - {name: peers, containerPort: 7464}
            {{- end }}
          # It passes during a long recovery, and fails when a GPU has.
          livenessProbe:
            httpGet: {path: /healthz, port: kvloft-metrics}
            timeoutSeconds: 5
          # Paces an update, and tells the peers. No engine depends on it.
          readinessProbe:
            httpGet: {path: /readyz, port: kvloft-metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [kvloft, drain, --timeout, 60s]
          resources:
            # The pool counts as this container's memory. A CPU limit would stall copies that
            # requests wait for.
            requests: {cpu: {{ quote .Values.requests.cpu }}, memory: {{ $memoryMi }}Mi}
            limits: {memory: {{ $memoryMi }}Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/kvloft/config, readOnly: true}
            - {name: socket, mountPath: /run/kvloft}
            {{- if not .Values.pool.hostPath }}
            - {name: pool, mountPath: /pool}
            {{- end }}
            {{- range $plan.folders }}
            - {name: {{ .name }}, mountPath: {{ .mountPath }}, subPath: {{ $name }}}
            {{- end }}
            {{- range $plan.claims }}
            - {name: {{ .name }}, mountPath: {{ .mountPath }}}
            {{- end }}
            {{- range $index, $secret := $plan.secrets }}
            - {name: secret-{{ $index }}, mountPath: /etc/kvloft/secrets/{{ $secret }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: socket, hostPath: {path: /run/{{ $name }}, type: DirectoryOrCreate}}
        {{- if not .Values.pool.hostPath }}
        - {name: pool, emptyDir: {medium: Memory, sizeLimit: {{ $poolMi }}Mi}}
        {{- end }}
        {{- range $plan.folders }}
        - {name: {{ .name }}, hostPath: {path: {{ quote .hostPath }}, type: Directory}}
        {{- end }}
        {{- range $plan.claims }}
        - {name: {{ .name }}, persistentVolumeClaim: {claimName: {{ quote .claim }}}}
        {{- end }}
        {{- range $index, $secret := $plan.secrets }}
        - {name: secret-{{ $index }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}  # 0440
        {{- end }}
{{- end }}
