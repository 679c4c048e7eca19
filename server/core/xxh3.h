// xxHash, with its vector width chosen at run time where the library can. For this folder alone.
#pragma once

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
#ifdef KVLOFT_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif
