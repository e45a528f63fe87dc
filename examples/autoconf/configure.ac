AC_INIT([app], [1])
AC_PROG_CC
AC_CHECK_FUNC([strtoul], [], [AC_MSG_ERROR([strtoul is missing])])
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
