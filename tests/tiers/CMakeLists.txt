kvloft_test(tiers kvloft_tiers)
