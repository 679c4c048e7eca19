{{/* Also names the folders on the node, so it always has "kvloft" in it. */}}
{{- define "kvloft.name" -}}
{{ contains "kvloft" .Release.Name | ternary .Release.Name (print "kvloft-" .Release.Name) }}
{{- end }}

{{- define "kvloft.selector" -}}
app.kubernetes.io/name: kvloft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvloft.labels" -}}
{{ include "kvloft.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* "64Gi" as 65536. */}}
{{- define "kvloft.mebibytes" -}}
{{ mul (regexFind "[0-9]+" . | atoi) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) }}
{{- end }}

{{/* The pool and its table, in MiB. */}}
{{- define "kvloft.poolVolume" -}}
{{ $pool := include "kvloft.mebibytes" .Values.pool.size | atoi -}}
{{ add $pool (div $pool 32) 1 }}
{{- end }}

{{/*
What follows from the values, as YAML:
  config    the daemon's file
  folders   each a name, a hostPath and a mountPath; the daemon has a folder of its own in it
  claims    each a name, a claim and a mountPath
  secrets   those that are mounted
  s3Secret  the one that sets variables
  peers     whether the daemons serve each other
*/}}
{{- define "kvloft.plan" -}}
{{- $name := include "kvloft.name" . }}
{{- $config := deepCopy .Values.config }}
{{- range $key := list "listen" "metrics" "memory" "memory-path" "tiers" }}
  {{- if hasKey $config $key }}
    {{- fail (printf "config.%s is the chart's to set; use the values pool and tiers" $key) }}
  {{- end }}
{{- end }}
{{- $plan := dict "folders" list "claims" list "secrets" .Values.secrets "config" $config }}
{{- $_ := set $config "listen" (list "unix:///run/kvloft/kvloft.sock") }}
{{- $_ = set $config "metrics" "0.0.0.0:9464" }}
{{- $_ = set $config "memory" .Values.pool.size }}
{{- $_ = set $config "memory-path" "/pool" }}
{{- with .Values.pool.hostPath }}
  {{- $_ = set $plan "folders" (list (dict "name" "pool" "hostPath" . "mountPath" "/pool")) }}
{{- end }}
{{- $tiers := list }}
{{- range $index, $given := .Values.tiers }}
  {{- $own := get (dict "disk" "hostPath" "fs" "claim" "s3" "secret" "peer" "secret") .type }}
  {{- if and (ne .type "s3") (not (get $given $own)) }}
    {{- fail (printf "tiers[%d]: a tier of type %s needs %s" $index .type $own) }}
  {{- end }}
  {{- $tier := omit $given $own }}
  {{- $context := dict "plan" $plan "tier" $tier "given" (get $given $own) "index" $index }}
  {{- $_ = set $context "peersName" (printf "%s-peers.%s.svc" $name $.Release.Namespace) }}
  {{- $_ = include (print "kvloft.tier." .type) $context }}
  {{- $tiers = append $tiers $tier }}
{{- end }}
{{- if $tiers }}{{ $_ = set $config "tiers" $tiers }}{{ end }}
{{- toYaml $plan }}
{{- end }}

{{/* Each of these completes .tier, and adds what it needs to .plan. */}}

{{- define "kvloft.tier.disk" -}}
{{- $paths := list }}
{{- range $drive, $hostPath := kindIs "string" .given | ternary (list .given) .given }}
  {{- $name := printf "disk-%d-%d" $.index $drive }}
  {{- $folder := dict "name" $name "hostPath" $hostPath "mountPath" (print "/mnt/" $name) }}
  {{- $_ := set $.plan "folders" (append $.plan.folders $folder) }}
  {{- $paths = append $paths $folder.mountPath }}
{{- end }}
{{- $_ := set .tier "path" $paths }}
{{- end }}

{{- define "kvloft.tier.fs" -}}
{{- $name := printf "fs-%d" .index }}
{{- $claim := dict "name" $name "claim" .given "mountPath" (print "/mnt/" $name) }}
{{- $_ := set .plan "claims" (append .plan.claims $claim) }}
{{- $_ = set .tier "path" (print $claim.mountPath "/kvloft") }}
{{- end }}

{{- define "kvloft.tier.s3" -}}
{{- if and .given .plan.s3Secret }}
  {{- fail (printf "tiers[%d]: only one s3 tier can have a secret; give the other a profile" .index) }}
{{- end }}
{{- with .given }}{{ $_ := set $.plan "s3Secret" . }}{{ end }}
{{- end }}

{{/* Mutual TLS, with one certificate for all the daemons. */}}
{{- define "kvloft.tier.peer" -}}
{{- if .plan.peers }}{{ fail (printf "tiers[%d]: one peer tier reaches every daemon" .index) }}{{ end }}
{{- $config := .plan.config }}
{{- $folder := print "/etc/kvloft/secrets/" .given }}
{{- range list $config .tier }}
  {{- $_ := set . "tls-cert" (print $folder "/tls.crt") }}
  {{- $_ = set . "tls-key" (print $folder "/tls.key") }}
{{- end }}
{{- $_ := set $config "tls-client-ca" (print $folder "/ca.crt") }}
{{- $_ = set $config "listen" (append $config.listen "0.0.0.0:7464") }}
{{- $_ = set .tier "tls-ca" (print $folder "/ca.crt") }}
{{- $_ = set .tier "address" (print .peersName ":7464") }}
{{- if $config.tenants }}
  {{- $daemons := dict "name" "kvloft-peers" "certificate" .peersName "peer" true }}
  {{- $_ = set $config "tenants" (append $config.tenants $daemons) }}
{{- end }}
{{- $_ = set .plan "secrets" (append .plan.secrets .given | uniq) }}
{{- $_ = set .plan "peers" true }}
{{- end }}
