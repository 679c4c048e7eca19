kvloft_test(common kvloft_common)
