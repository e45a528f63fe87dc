cc_binary(
    name = "app-linked",
    srcs = ["app.c"],
    linkopts = ["-fuse-ld=bfd", "-Wl,-q"],
)

genrule(
    name = "train",
    srcs = [":app-linked"],
    outs = ["app.hlprof"],
    cmd = """
        hotlink rewrite $< -o $(@D)/app-instrumented --instrument=$$PWD/$(@D)/profile
        $(@D)/app-instrumented 20000
        hotlink profile convert $(@D)/profile -o $@
    """,
)

genrule(
    name = "optimize",
    srcs = [":app-linked", "app.hlprof"],
    outs = ["app"],
    cmd = "hotlink rewrite $(location :app-linked) -o $@ --profile=$(location app.hlprof)",
    executable = True,
)
