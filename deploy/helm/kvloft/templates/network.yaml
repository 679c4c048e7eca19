{{- if .Values.daemonSet.enabled }}
{{- $peers := (include "kvloft.plan" . | fromYaml).peers }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvloft.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kvloft.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvloft.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9464}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.monitoring.namespace }}}
    {{- if $peers }}
    - ports: [{port: 7464}]
      from:
        - podSelector:
            matchLabels: {{- include "kvloft.selector" . | nindent 14 }}
---
# Its name resolves to every daemon that is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvloft.name" . }}-peers
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kvloft.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "kvloft.selector" . | nindent 4 }}
  ports:
    - {name: peers, port: 7464}
    {{- end }}
{{- end }}
