kvloft_test(policy kvloft_policy)
