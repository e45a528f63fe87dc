cmake_minimum_required(VERSION 3.19)
project(app C)

find_package(Hotlink REQUIRED)

add_executable(app app.c)
hotlink_optimize(app TRAIN 20000 OPTIONS report=app.html)
