kvloft_test(tiers kvloft_pool kvloft_tiers)
