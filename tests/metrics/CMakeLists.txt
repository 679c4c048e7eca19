kvloft_test(metrics kvloft_metrics)
