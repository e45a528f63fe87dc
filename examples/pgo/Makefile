# PGO and LTO by the compiler, and then hotlink: make CC=gcc, or make CC=clang PROFDATA=llvm-profdata
CFLAGS = -O2
PROFDATA = llvm-profdata
TRAINING = 20000
HOTLINK := -B$(shell hotlink linker-dir)

ifneq ($(findstring clang,$(CC)),)
  LTO = -flto=thin
  LINKER = -fuse-ld=lld
  MERGE = $(PROFDATA) merge pgo/*.profraw -o pgo/default.profdata
else
  LTO = -flto
  # gcc finds an object's counts by this name, which must be the same in both compilations.
  NAME = -dumpbase app
endif

# 4. Link the very objects that hotlink's counts came from.
app: app.o profile.stamp
	$(CC) $(CFLAGS) $(LTO) $(LINKER) $(LDFLAGS) $(HOTLINK) -Wl,--hotlink-profile=profile app.o -o $@

# 3. Train hotlink on the code that PGO and LTO have made.
profile.stamp: app.o
	$(CC) $(CFLAGS) $(LTO) $(LINKER) $(HOTLINK) -Wl,--hotlink-instrument=$(CURDIR)/profile app.o -o app-instrumented
	rm -rf profile
	./app-instrumented $(TRAINING)
	touch $@

# 2. Compile with the compiler's profile.
app.o: app.c pgo.stamp
	$(CC) $(CFLAGS) $(LTO) $(NAME) -fprofile-use=$(CURDIR)/pgo -c app.c -o $@

# 1. Train the compiler.
pgo.stamp: app.c
	$(CC) $(CFLAGS) $(NAME) -fprofile-generate=$(CURDIR)/pgo -c app.c -o app-counting.o
	$(CC) -fprofile-generate app-counting.o -o app-counting
	rm -rf pgo
	./app-counting $(TRAINING)
	$(MERGE)
	touch $@
