find_package(GTest REQUIRED)

file(GLOB tests CONFIGURE_DEPENDS *.cpp)
add_executable(castiron_tests EXCLUDE_FROM_ALL ${tests})
target_link_libraries(castiron_tests PRIVATE castiron castiron_core castiron_warnings GTest::gtest_main)
target_compile_definitions(castiron_tests PRIVATE CASTIRON_TEST_FILES="${PROJECT_SOURCE_DIR}/tests/files")
add_test(NAME castiron_tests COMMAND castiron_tests)
