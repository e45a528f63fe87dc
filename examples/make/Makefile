CFLAGS = -O2
HOTLINK := -B$(shell hotlink linker-dir)

app: app.o profile.stamp
	$(CC) $(LDFLAGS) $(HOTLINK) -Wl,--hotlink-profile=profile app.o -o $@

app-instrumented: app.o
	$(CC) $(LDFLAGS) $(HOTLINK) -Wl,--hotlink-instrument=$(CURDIR)/profile app.o -o $@

profile.stamp: app-instrumented
	rm -rf profile
	$(EMULATOR) ./app-instrumented 20000
	touch $@
