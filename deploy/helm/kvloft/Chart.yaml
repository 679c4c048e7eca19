apiVersion: v2
name: kvloft
description: A KV cache daemon on each GPU node, with its dashboard and alerts
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
