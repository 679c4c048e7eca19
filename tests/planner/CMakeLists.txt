kvloft_test(planner kvloft_planner)
