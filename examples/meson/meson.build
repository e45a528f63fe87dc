project('app', 'c', default_options: ['buildtype=release'])

hotlink = '-B' + run_command('hotlink', 'linker-dir', check: true).stdout().strip()
profile = meson.current_build_dir() / 'profile'

instrumented = executable('app-instrumented', 'app.c',
  link_args: [hotlink, '-Wl,--hotlink-instrument=' + profile])

training = custom_target(output: 'training.log', capture: true, command: [instrumented, '20000'])

executable('app',
  objects: instrumented.extract_all_objects(recursive: true),
  link_args: [hotlink, '-Wl,--hotlink-profile=' + profile],
  link_depends: training)
