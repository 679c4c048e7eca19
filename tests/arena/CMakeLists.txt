kvloft_test(arena kvloft_arena)
