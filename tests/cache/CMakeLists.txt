kvloft_test(cache kvloft_cache kvloft_tiers)
