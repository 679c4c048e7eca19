{{- if .Values.daemonSet }}
{{- $name := include "kvloft.name" . }}
{{- range .Values.engineNamespaces }}
---
# On each node this is that node's folder. As a claim, it asks no right to host paths of the engines.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $name }}-socket-{{ . }}
  labels: {{- include "kvloft.labels" $ | nindent 4 }}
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
spec:
  storageClassName: ""
  volumeName: {{ $name }}-socket-{{ . }}
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
{{- end }}
{{- end }}
