{{- if .Values.daemonSet.enabled }}
{{- $name := include "kvloft.name" . }}
{{- range .Values.engineNamespaces }}
---
# On each node this is that node's folder. As a claim, it asks no right to host paths of the engines.
# Both outlive the release, since an engine cannot start without its claim.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $name }}-socket-{{ . }}
  labels: {{- include "kvloft.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ quote . }}, name: {{ $name }}-socket}
  hostPath: {path: /run/{{ $name }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-socket
  namespace: {{ quote . }}
  labels: {{- include "kvloft.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  storageClassName: ""
  volumeName: {{ $name }}-socket-{{ . }}
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
{{- end }}
{{- end }}
