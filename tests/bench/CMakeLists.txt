kvloft_test(bench kvloft_bench)
