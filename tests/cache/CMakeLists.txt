kvloft_test(cache kvloft_cache)
