{{- $name := include "kvloft.name" . }}
{{- $labels := include "kvloft.labels" . | fromYaml | merge (deepCopy .Values.monitoring.labels) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kvloft.labels" . | nindent 4 }}
    grafana_dashboard: "1"  # What the sidecar of Grafana's chart looks for.
data:
  kvloft.json: | {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- if .Values.daemonSet.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvloft.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: kvloft-metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: kvloft}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- end }}
