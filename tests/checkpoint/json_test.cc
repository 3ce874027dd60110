// Our JSON agrees with the library's.

#include "checkpoint/json.h"

#include <string>

#include "gtest/gtest.h"

namespace kvstore::checkpoint {
namespace {

void ExpectSameJson(const JsonValue& ours, const Json& theirs) {
  EXPECT_EQ(ours.is_null(), theirs.is_null());
  if (theirs.is_string()) {
    EXPECT_EQ(ours.AsText(), theirs.get<std::string>());
    EXPECT_EQ(StringText(ours.AsText()), theirs.dump());
  } else if (theirs.is_number_unsigned()) {
    EXPECT_EQ(ours.AsUnsigned(), theirs.get<std::uint64_t>());
  } else if (theirs.is_number()) {
    EXPECT_EQ(ours.AsNumber(), theirs.get<double>());
    EXPECT_THROW(ours.AsUnsigned(), Malformed);
  } else if (theirs.is_array()) {
    for (std::size_t i = 0; i < theirs.size(); ++i) ExpectSameJson(ours.Element(i), theirs[i]);
    EXPECT_THROW(ours.Element(theirs.size()), Malformed);
  } else if (theirs.is_object()) {
    for (const auto& member : theirs.items())
      ExpectSameJson(ours.Member(member.key()), member.value());
  }
}

TEST(JsonDocument, AgreesWithTheLibraryAfterAnyChangeOfOneByte) {
  const std::string sample =
      R"({"a":[0,10,-2,1.5e3,18446744073709551615,[],{}], "b":null,"c":[true,false],)"
      R"("b":"\"\\x","é\n":"\u0001\ud83d\ude00"} )";
  for (std::size_t at = 0; at < sample.size(); ++at) {
    // Each byte in turn takes this place. Then the place is left out, and then all from it on.
    for (int change = 0; change < 258; ++change) {
      std::string text = sample;
      if (change < 256) {
        text[at] = static_cast<char>(change);
      } else {
        text.erase(at, change == 256 ? 1 : std::string::npos);
      }
      SCOPED_TRACE(text);
      if (change != 0 && Json::accept(text)) {
        ExpectSameJson(JsonDocument(text).root(), Json::parse(text));
      } else {
        ASSERT_ANY_THROW(JsonDocument{text});
      }
    }
  }
}

TEST(JsonText, OrdersMembersAsTheLibraryDoes) {
  EXPECT_EQ(ObjectText({{"é", "1"}, {"a#", "[]"}, {"a\"", "{}"}, {"a", "null"}}),
            Json::parse(R"({"é":1,"a#":[],"a\"":{},"a":null})").dump());
}

}  // namespace
}  // namespace kvstore::checkpoint
