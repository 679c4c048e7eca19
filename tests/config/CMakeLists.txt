kvloft_test(config kvloft_config)
